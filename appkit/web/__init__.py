"""HTTP: handlers decode a request, call the runtime and encode its answer."""

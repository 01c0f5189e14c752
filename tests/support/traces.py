"""Traces in a form that a test can compare whole."""


def tree(trace, parent=None):
    spans = sorted(trace.data.spans, key=lambda span: span.start_time_ns)
    return [
        (span.span_type, span.name, span.status.description or "OK", *tree(trace, span.span_id))
        for span in spans
        if span.parent_id == parent
    ]

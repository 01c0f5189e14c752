"""The protocols of other people's clients. Each is a decoder and an encoder around one run.

A request takes these steps:

1. `large_bodies.py` reads its body, and the protocol's module decodes that to a `Submission`.
2. `placement.py` finds the thread that it belongs to, and `matching.py` which messages are new.
3. `comparing.py` and `edits.py` find what the client has changed in the others.
4. `client_messages.py` turns the new ones into our own messages, and `submission.py` starts the
   run. If that is in a branch, `past_runs.py` says which runs must come along.
5. The protocol's encoder turns the run's events into the reply.

`openai_common.py` has what Responses and chat completions share, and `ui_streams.py` what AG-UI and
the AI SDK share.
"""

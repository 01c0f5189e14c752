"""The clocks that instances go by. Tests shorten them, so read them from this module each time."""

TICK_SECONDS = 0.1  # between copies of new events, and between looks for what others wrote
BEAT_SECONDS = 4.0  # between renewals of leases, and between sweeps
LEASE_SECONDS = 20.0
KEEP_SECONDS = 300.0  # for which a finished run can be resumed

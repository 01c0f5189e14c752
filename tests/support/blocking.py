"""Makes a blocking call on the event loop raise, wherever appkit's code is on the stack."""

import pytest
from blockbuster import blockbuster_ctx

ALLOWED = [  # what is called, from where
    (["os.path.abspath", "os.stat"], "appkit/app.py", "__init__"),  # once, for the project's root
    (["os.getcwd"], "pathlib.py", "cwd"),  # touches no disk
    (["os.getcwd"], "pathlib/__init__.py", "cwd"),  # the same, on Python 3.14
    (["threading.Lock.acquire"], "standalone/run.py", "run_blocking"),  # that is its job
    # For each new connection, the driver looks for ~/.pgpass and ~/.postgresql.
    (["os.path.abspath", "os.stat"], "asyncpg/connect_utils.py", "_parse_connect_arguments"),
    # Once, at start-up, for the folder of a user's `web.static`.
    (["os.path.abspath", "os.stat"], "aiohttp/web_urldispatcher.py", "__init__"),
    (["io.TextIOWrapper.write", "io.BufferedWriter.write"], "logging/__init__.py", "emit"),
]


@pytest.fixture(autouse=True)
def never_blocks():
    with blockbuster_ctx("appkit") as detector:
        for calls, file, function in ALLOWED:
            for call in calls:
                detector.functions[call].can_block_in(file, function)
        yield

"""The app: its plugins, and the tools that markdown agents can ask for by name."""

from datetime import datetime
from zoneinfo import ZoneInfo

from appkit import Agents, Server, create_app, tool


@tool
def get_time(timezone: str) -> str:
    """Get the current time in a time zone.

    Args:
        timezone: IANA name, such as Europe/Paris.
    """
    return datetime.now(ZoneInfo(timezone)).strftime("%A %H:%M")


# For SQL, files and Genie, add Analytics(), Files() and Genie() here. Restart after an edit.
app = create_app(plugins=[Server(), Agents(tools=[get_time])])

if __name__ == "__main__":
    raise SystemExit("Start this app with `appkit serve`, in the project's folder.")

"""The prompt and the tool, for the Python hosts that start in this folder."""

INSTRUCTIONS = "You report the weather. Look it up with your tool, then answer briefly."
MODEL = "databricks-scripted"


async def get_weather(city: str) -> str:
    """Get the weather in a city."""
    return f"Sunny in {city}"

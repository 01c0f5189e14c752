from appkit import create_agent, tool


@tool
async def get_weather(city: str) -> str:
    """Get the weather in a city."""
    return f"Sunny in {city}"


agent = create_agent(
    instructions="You report the weather. Look it up with your tool, then answer briefly.",
    model="databricks-scripted",
    tools=[get_weather],
)

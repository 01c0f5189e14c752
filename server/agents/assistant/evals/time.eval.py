from appkit.evals import define_eval, matches


@define_eval(description="Looks up the time and does not guess it", tags=["smoke"])
async def test(t):
    await t.send("What time is it in Tokyo?")
    t.succeeded()
    t.called_tool_with("get_time", {"timezone": "Asia/Tokyo"})
    t.check(t.reply, matches(r"\d:\d\d"))

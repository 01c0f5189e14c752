from appkit.evals import define_eval, equals, includes


@define_eval(description="Answers from the data, with a table and a chart, also in a follow-up")
async def test(t):
    await t.send("Show sales by region.")
    t.succeeded()
    t.called_tool_with("sales", {"by": "region"})
    t.check({file.media_type for file in t.files}, equals({"text/csv", "image/png"}))
    t.check(t.reply, includes("South"))

    await t.send("Which product sells best?")
    t.called_tool_with("sales", {"by": "product"})
    t.check(t.reply, includes("Bikes"))

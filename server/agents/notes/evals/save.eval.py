from appkit.evals import define_eval


@define_eval(description="Asks to save the note")
async def test(t):
    await t.send("Save a note: buy milk")  # an eval denies the call unless told otherwise
    t.succeeded()
    t.called_tool("save_note")

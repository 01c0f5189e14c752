from appkit.evals import define_eval, includes, is_judge_configured


@define_eval(description="Writes release notes with its skill")
async def test(t):
    await t.send("/release-notes We added CSV export and fixed a crash on login.")
    t.succeeded()
    t.check(t.reply, includes("CSV"))
    if is_judge_configured():
        await t.judge.closed_qa("Is each change a bullet that starts with a verb?")

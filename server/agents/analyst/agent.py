"""An analyst over sales.csv, the made-up sales of a bicycle shop.

Its one tool both adds up and draws, because the embedded model is too small to take two steps. With
a larger model, let it write SQL and choose its own charts, as docs/tutorial.md does.
"""

import csv
from collections import Counter
from pathlib import Path
from typing import Literal

from appkit import Charts, ToolContext, create_agent, tool

SALES = Path(__file__).with_name("sales.csv")


@tool(effect="read")
def sales(by: Literal["month", "region", "product"], ctx: ToolContext) -> dict:
    """Get the sales for each month, region or product."""
    totals: Counter[str] = Counter()
    with SALES.open(newline="") as file:
        for row in csv.DictReader(file):
            totals[row[by]] += int(row["euros"])
    rows = [{by: name, "euros": euros} for name, euros in totals.items()]
    title = f"Sales by {by} in 2026 (made-up data)"
    ctx.attach(f"sales-by-{by}.png", Charts().png(rows, "bar", by, "euros", title=title))
    best, most = totals.most_common(1)[0]
    summary = f"The best {by} is {best}, with {most:,} euros."
    return {"columns": [by, "euros"], "data": rows, "summary": summary}  # the page draws a table


agent = create_agent(
    description='Charts the sales of a made-up shop. Try "Show sales by region."',
    instructions=(
        "You are a shop's analyst. "
        "Call sales for every question about sales, months, regions or products."
    ),
    tools=[sales],
    base_system_prompt=False,
)

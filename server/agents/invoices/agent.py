"""An agent whose answer is a checked value and not prose, for extraction in bulk."""

from dataclasses import dataclass
from datetime import date

from appkit import create_agent


@dataclass
class Invoice:
    vendor: str
    total: float
    due: date


agent = create_agent(
    instructions="Read the invoice, and call final_answer with its vendor, total and due date.",
    description='Extracts fields. Try "Invoice from Contoso. Total: 80 EUR. Due: 2027-02-01."',
    output=Invoice,
    base_system_prompt=False,
)

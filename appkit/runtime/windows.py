"""How much of a thread fits a model's window. No provider says, so refusals teach it."""

from collections import OrderedDict

FIRST_GUESS_CHARS = 3_000_000  # more than any window, and less than a request may be
MAX_REMEMBERED = 10_000

Key = tuple[str, str]  # a model and a thread: characters per token differ by language


class Windows:
    def __init__(self) -> None:
        self._budgets: OrderedDict[Key, int] = OrderedDict()

    def budget(self, key: Key) -> int:
        return self._budgets.get(key, FIRST_GUESS_CHARS)

    def remember(self, key: Key, budget: int) -> None:
        self._budgets[key] = budget
        self._budgets.move_to_end(key)
        if len(self._budgets) > MAX_REMEMBERED:
            self._budgets.popitem(last=False)

"""For tests of your own agents: a model that follows a script, and the app in your process."""

from appkit.testing.scripted import ScriptedModel, call
from appkit.testing.serving import serving

__all__ = ["ScriptedModel", "call", "serving"]

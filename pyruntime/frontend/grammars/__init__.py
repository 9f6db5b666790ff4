"""From a request's options to the one grammar that llguidance enforces."""

from pyruntime.frontend.grammars.build import build_grammar
from pyruntime.frontend.grammars.thinking import binding_budget

__all__ = ["binding_budget", "build_grammar"]

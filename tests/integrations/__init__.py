"""harken inside the real transformers package, and the example engine."""

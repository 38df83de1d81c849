"""harken inside other libraries. A module here imports its library; this package imports none."""

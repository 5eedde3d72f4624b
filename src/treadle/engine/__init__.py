"""The engine behind `Run`. docs/architecture.md says which module owns which state."""

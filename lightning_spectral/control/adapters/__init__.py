"""The step of an adapted layer, whose base is never written or decomposed. docs/adapters.md describes it."""

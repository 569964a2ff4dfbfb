"""A frozen base weight plus its adapters, as one operator. docs/adapters.md describes it."""

"""``max_update``: scaling down the change that an optimizer step makes to a layer. docs/maths.md describes it."""

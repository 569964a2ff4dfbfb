"""Adapters for other training frameworks. Each module needs its own optional dependency."""

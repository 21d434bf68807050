"""Deciding how much decay training gets, and bringing it to the optimizers. No Lightning here."""

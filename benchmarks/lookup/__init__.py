"""How many tokens a step the look-up drafter wins on real pages."""

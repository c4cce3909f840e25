"""Operations on the agents of a run directory."""

"""Models that predict the next sentence from sentence vectors."""

"""Study settings and the study file that holds them."""

"""The bundled recipes, installed as `hfrecipes.recipes`."""

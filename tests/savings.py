"""What takes half of a tiny run's time, and is done in full only in the tests that read it."""

from hfrecipes.recipe.catalog import bundled_rows


def draw_no_plots(patch):
    patch.setattr("matplotlib.figure.Figure.savefig", lambda _, file, **options: file.write("<svg/>"))


def ask_two_general_questions(patch):
    patch.setattr("hfrecipes.evaluate.forgetting.bundled_rows", lambda name: bundled_rows(name)[:2])
    patch.setattr("hfrecipes.evaluate.forgetting.ANSWER_TOKENS", 2)


def write_short_samples(patch):
    """A random model never stops by itself."""
    patch.setattr("hfrecipes.generate.options.DEFAULT_NEW_TOKENS", 24)
    patch.setattr("hfrecipes.tasks.chat.prefer.Prefer.least_reply_tokens", 24)

"""How the rules of reading have changed. `run.json` records a run's version, so that it resumes on the same rows."""

READING_VERSION = 5


class Since:
    """The first version that has each rule. A reader asks `request.has(Since.RULE)`."""

    WHOLE_COLUMNS = 2
    """A label's column says how to read its numbers, and whether a row has several."""
    CONVERSATIONS = 2
    """A conversation may lie in several columns, and has its reasoning and its marks."""
    SHOWN_CELLS = 2
    """A sheet's formats, merged cells and errors count."""
    CUT_DOCUMENTS = 2
    """`data.cut_at` applies to a document."""
    HUB_SPLITS = 2
    """`data.limit` samples a Hub data set, and rows to score come from its own split for them."""
    FAIR_LABELS = 3
    """A rare label gets its share of the held-out rows."""
    TOOL_CALLS = 4
    """They are read, and do not drop their row."""
    SHEET_SIGNS = 5
    """`(5)` and a red 5 are negative numbers, and the apostrophe of `'=` is not part of its cell."""
    FOLDER_SPLITS = 5
    """A folder gives one split, and none of the runs in it."""
    DETECTED_ENCODING = 5
    """chardet finds it. Before, it was one of `earlier_encodings`."""
    CONLL_COLUMNS = 5
    """Any of a CoNLL file's columns may be the words or the tags, and not just the first and the last."""
    FIELD_LAYOUTS = 5
    """The files of annotation tools and search data sets are read, and a reading must make sense."""
    UNFLATTERED = 5
    """Near-duplicates stay on one side of the split, and the scored rows pick no checkpoint."""
    WHOLE_TEXTS = 5
    """A long text is read in pieces, and is not cut."""
    EXACT_SCHEMAS = 5
    """A row is checked against its schema's `format`, and 4.47 is a multiple of 0.01."""
    UNLABELLED_ROWS = 5
    """A classifier keeps the rows whose label is empty, and `data.sample` may be set."""
    NEW_HEAD_RATE = 5
    """Adapters under a new head take a higher learning rate."""
    CUES_OF_FEW_ROWS = 5
    """A fact's wording needs less evidence where the texts are few. It decides which texts are trained on."""
    BOOKS = 5
    """Project Gutenberg's licence is left out of any text, and not just of poems. A file may hold several books."""


def earlier_encodings(version: int) -> tuple[str, ...]:
    """Those that a run of this version may have taken a file for."""
    usual = ("cp1252", "gb18030", "cp932", "cp1251", "cp1253", "utf-16-le", "utf-16-be")
    if version > 1:
        return usual
    return (
        *usual,
        *("cp949", "johab", "big5", "euc_jp", "shift_jis", "koi8_r", "mac_cyrillic", "cp866", "iso8859_5", "iso8859_7"),
        *("cp1250", "cp1254", "cp1255", "cp1256", "cp1257", "cp874", "iso8859_6", "iso8859_8"),
    )

HOSTILE = "<script>alert(0)</script> {{7*7}} {name} [x](javascript:y) \x1b[2J"
SHOWN = HOSTILE.replace("\x1b", "\\u001b")

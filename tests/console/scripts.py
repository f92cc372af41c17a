"""What the scripted models say."""

KEY = "open-sesame"
MARKUP = '<img src=x onerror="document.title=1"><script>document.title=2</script>[a](/b)'
ESCAPES = "\x1b[31mred\x1b]0;title\x07\x9b2J"
THOUGHT = f"Let me think. {MARKUP}{ESCAPES}"
ANSWER = (
    f"**Bold**, *slanted*, `<b>` and 2 * 3 * 4. {MARKUP}{ESCAPES}\n\n```html\n<i>**x**</i>\n```"
)
CALL = '<tool_call>\n{"name": "get_weather", "arguments": {"city": "%s"}}\n</tool_call>'

SCRIPTS = {
    "thinker": {"text": f"<think>{THOUGHT}</think>{ANSWER}"},
    "caller": {"text": CALL % "Oslo" + "\n" + CALL % "<b>Lima</b>"},
    "endless": {"text": "On and on. ", "repeat": True, "token_seconds": 0.05},
}

"""From a source to records, in three steps.

1. Raw rows: `storage` finds and parses them, with `splits`, `tables`, `frames` and `on_disk`.
2. Named fields: `rows` applies `columns`, and `cells` reads single values.
3. Records: `sources` picks `pairs` or `questions`, and `open_questions` reads the rest. All build
   their prompts with `messages` and `background`, and `unread` stops at text that is left out.
"""

"""Makes the API page show each docstring's example as code.

The docstrings head it `Example:`, as optax does, but mkdocstrings takes only `Examples:` for code.
"""

import griffe


class ExamplesAsCode(griffe.Extension):
    def on_instance(self, *, obj, **kwargs):
        if obj.docstring:
            obj.docstring.value = obj.docstring.value.replace("\nExample:\n", "\nExamples:\n")

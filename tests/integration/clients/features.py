"""Lists the fields and types that a request uses, without any of its text."""

# What lies under these keys is the application's own: a schema, a tool's arguments or its labels.
OPAQUE = ("parameters", "input_schema", "schema", "arguments", "metadata", "client_metadata")
# The value of one of these keys chooses a behaviour, so each value is a feature.
CHOICES = ("include", "tool_choice", "execution", "syntax", "phase", "summary", "context", "detail")


def features_of(request):
    """Returns paths such as `input[message:user].content[input_text].text`."""
    query = request.path.partition("?")[2]
    return {*_paths(request.params, "", ""), *([f"?{query}"] if query else [])}


def _paths(value, path, key):
    if isinstance(value, list):
        if not value:
            yield f"{path}[]"
        for item in value:
            yield from _paths(item, path, key)
    elif isinstance(value, dict):
        tags = [value[tag] for tag in ("type", "role") if isinstance(value.get(tag), str)]
        path += f"[{':'.join(tags)}]" if tags else ""
        yield from [path] if path else []
        for name, inner in value.items():
            if name in OPAQUE or (name == "input" and path):
                yield f"{path}.{name}".lstrip(".")
            elif name not in ("type", "role"):
                yield from _paths(inner, f"{path}.{name}".lstrip("."), name)
    elif value is None:
        yield f"{path}=null"
    else:
        yield f"{path}={value}" if key in CHOICES else path

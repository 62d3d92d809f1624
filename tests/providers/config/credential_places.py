"""The places in a request body where a credential can be, each as a function of the key."""


def mcp(**fields):
    return {"tools": [{"type": "mcp", "server_label": "wiki", **fields}]}


def azure(**parameters):
    return {"data_sources": [{"type": "azure_search", "parameters": parameters}]}


def picture(url):
    part = {"type": "image_url", "image_url": {"url": url}}
    return {"messages": [{"role": "user", "content": [part]}]}


PLACES = {
    "MCP authorization": lambda key: mcp(authorization=key),
    "MCP bearer": lambda key: mcp(headers={"Authorization": f"Bearer {key}"}),
    "any MCP header": lambda key: mcp(headers={"X-Wiki": key}),
    "a URL's password": lambda key: mcp(server_url=f"https://me:{key}@wiki.test/mcp"),
    "a URL's user": lambda key: mcp(server_url=f"https://{key}@wiki.test/mcp"),
    "a URL's query": lambda key: mcp(server_url=f"https://wiki.test/mcp?a=1&access_token={key}"),
    "tools in the input": lambda key: {"input": [mcp(authorization=key)]},
    "mcp_servers": lambda key: {"mcp_servers": [{"name": "w", "authorization_token": key}]},
    "api_key": lambda key: {"api_key": key},
    "camel case": lambda key: {"vendor": {"clientSecret": key}},
    "extra_headers": lambda key: {"extra_headers": {"X-Team": key}},
    "Azure's key": lambda key: azure(authentication={"type": "api_key", "key": key}),
    "Azure's older key": lambda key: azure(embeddingKey=key),
    "a connection string": lambda key: azure(connection_string=f"Server=db;Password={key}"),
    "a signed image": lambda key: picture(f"https://files.test/a.png?X-Amz-Signature={key}"),
}

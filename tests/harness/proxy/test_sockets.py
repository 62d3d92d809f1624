"""`serve --out` passes a WebSocket on, and judges and stores each of its turns."""

from llmconform.harness.store.run import Run
from llmconform.providers.core.exchange import Socket
from tests.harness.proxy.proxying import KEY, Proxy
from tests.providers.test_websocket import remote, turn
from tests.support.loopback import scripted, served


async def test_turns_are_judged_and_the_applications_key_is_passed_on_but_not_kept(
    tmp_path, monkeypatch
):
    monkeypatch.setenv("KEY", KEY)
    proxy = Proxy(tmp_path)
    with served(scripted("websocket-items-never-done"), KEY) as url, proxy.before(url):
        async with remote(proxy.url, api_key_env="KEY") as application:
            with Socket() as socket:
                first = await turn(application, socket, instructions=f"The key is {KEY}.")
                assert (await turn(application, socket, previous_response_id=first.id)).served
    assert proxy.broken == {"responses.item-order": 2}
    assert [r.case for r in Run.open(proxy.folder).results()] == ["traffic/responses[websocket]"]
    assert not any(KEY in file.read_text() for file in proxy.folder.glob("*.json*"))

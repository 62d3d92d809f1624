import pytest
from aiohttp import web
from huggingface_hub import constants

from llmconform.providers import SetupError
from tests.providers.local.driving import local
from tests.support.loopback import served_app


@pytest.mark.parametrize(
    ("code", "advice"),
    [
        ("GatedRepo", "accept its licence at https://huggingface.co/some/model"),
        ("RepoNotFound", "Check the spelling"),
    ],
)
async def test_a_refused_download_says_what_to_do(code, advice, monkeypatch, tmp_path):
    async def refuse(request):
        return web.Response(status=401, headers={"x-error-code": code})

    app = web.Application()
    app.router.add_route("*", "/{path:.*}", refuse)
    with served_app(app) as url:
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        with pytest.raises(SetupError, match=advice):
            await local("some/model").start()

import pytest

from comfyui_dyno.command.address import parse_address
from comfyui_dyno.command.main import main
from comfyui_dyno.workflows.errors import UserError


@pytest.mark.parametrize(
    ("text", "url"),
    [
        ("127.0.0.1:8188", "http://127.0.0.1:8188"),
        (" http://127.0.0.1:8188/#0b1c-4f\n", "http://127.0.0.1:8188"),
        ("HTTPS://host.test/comfy/?template=a&x=http://b#c", "https://host.test/comfy"),
        ("ann:p@ss:word@[::1]:8188/", "http://[::1]:8188"),
        ("https://host.test/@ann/comfy", "https://host.test/@ann/comfy"),
    ],
)
def test_addresses_as_people_paste_them(text, url):
    assert parse_address(text).url == url and "word" not in repr(parse_address(text))


@pytest.mark.parametrize(
    "text", ["", "ftp://a", "http://a:99999", "a:SECRET", "ann:12#SECRET@a", "http://ann:/SECRET@a"]
)
def test_what_is_no_address_is_refused_and_not_repeated(text):
    with pytest.raises(UserError, match="not an address") as refusal:
        parse_address(text)
    assert "SECRET" not in str(refusal.value)


@pytest.mark.parametrize(
    "arguments",
    [
        "run absent --sever http://ann:SECRET@127.0.0.1",
        "run absent --s=http://ann:SECRET@127.0.0.1",
        "run absent --header Authorization: Bearer SECRET",
        "run absent --header SECRET",
        "--header X-Key:SECRET run absent",
        "run http://ann:SECRET@127.0.0.1/?token=SECRET",
    ],
)
def test_a_slip_of_the_hand_does_not_print_the_secret(capsys, arguments):
    with pytest.raises(SystemExit, match="2"):
        raise SystemExit(main(arguments.split()))
    assert "SECRET" not in "".join(capsys.readouterr())

import pytest

from gradtool.storage.urls import hide_secrets, with_secrets, without_secrets


@pytest.mark.parametrize(
    ("form", "secret"),
    [
        ("OSError: cannot reach https://{}@host/a.bin, giving up", "me:hunter2"),
        ("cannot open 's3://{}@bucket/key'", "KEY:wJalr/K7MDENG/bPxRf"),
        ("postgresql://{}@db:5432/runs", "me:p@ss"),
        ("redis://{}@db", ":a?b#c"),
        ("git clone https://{}@host/repo", "sometoken"),
        ("403 for url: https://host/a?{} (Forbidden)", "X-Amz-Credential=AB%2F1&X-Amz-Signature=9f"),
        ("403 for 'https://host/a?{}'", "TOKEN"),
        ("Max retries exceeded with url: /a/b?{} (Caused by a timeout)", "sig=abc"),
        ("Invalid user token: {}", "hf_" + "aB3" * 11),
        ("cannot log in with {}.", "ghp_" + "aB3" * 12),
        ("Incorrect key provided: {}", "sk-proj-" + "aB3" * 12),
        ("{{'Authorization': 'Bearer {}'}}", "abc.def-123"),
        ("Authorization: Basic {}", "bWU6aHVudGVyMg=="),
        ("login(api_key='{}', host=None)", "abc123"),
        ("WANDB_API_KEY={} python train.py", "0f" * 20),
        ("train.py --hf-token {} --lr 3e-4", "0f" * 20),
        ('{{"aws_secret_access_key": "{}"}}', "wJalr/K7MDENG+bPxRf"),
        ("password: {}", "p!w"),
    ],
)
def test_a_secret_is_hidden_and_the_rest_stays(form, secret):
    assert hide_secrets(form.format(secret)) == form.format("***")


@pytest.mark.parametrize(
    "text",
    [
        "RuntimeError: CUDA out of memory. Tried to allocate 2.00 GiB. Did you mean train/loss?",
        "step 5 | loss: 2.3 | tokens=4096000 | mAP@0.5: 0.3 | pad_token='<|endoftext|>' eos_token_id=128001",
        "Unexpected token received in hf_hub_download",
        "hf://gpt2@main/model.safetensors, http://localhost:8000/run@3/a and http://[::1]:80/a@b",
    ],
)
def test_ordinary_text_stays(text):
    assert hide_secrets(text) == text


def test_a_password_with_a_slash_is_taken_aside_whole():
    assert without_secrets("s3://KEY:SE/CRET@urls-test/a@b?TOKEN") == "s3://urls-test/a@b"
    assert with_secrets("s3://urls-test/a@b") == "s3://KEY:SE%2FCRET@urls-test/a@b?TOKEN"
    assert (
        hide_secrets('Invalid bucket name "KEY:SE%2FCRET@urls-test"') == 'Invalid bucket name "***@urls-test"'
    )


@pytest.mark.parametrize(
    "form",
    [
        "Command '['python', 't.py', '--hf_token', '{}']' returned non-zero exit status 1",
        "['wandb', 'login', '{}']",
        "train.py --password {} --lr 1",
        "wandb_key={}",
        "could not reach user:{}@db.example:5432",
        "BlobEndpoint=x;SharedAccessSignature=sv=2020&sig={}",
        "https://user:123/{}@example.org/a",
    ],
)
def test_secrets_in_an_error_s_line(form):
    assert "abcdEFGH" not in hide_secrets(form.format("abcdEFGH12345678"))

import ctypes
import io
import zlib

import numpy as np
import PIL.Image
import pytest

import localspec
from localspec import ContextOverflowError, InvalidInputError, ModelError
from localspec.backend import pixels
from localspec.backend.native import llama
from localspec.contracts.backend import Chunk
from localspec.data.images import IMAGE_PLACE, MAX_IMAGE_BYTES, MAX_IMAGES, from_base64
from localspec.data.messages import as_messages
from localspec.data.request import Request, Settings
from tests.support import tiny_heads
from tests.support.contexts import needs_kernels
from tests.support.engines import draft_model_of, logprobs, record_batches
from tests.support.fakes import Client, run
from tests.support.tiny_models import write_model
from tests.support.tiny_vision import picture, projector_of, write_projector, write_vision_model

GREEDY = {"temperature": 0, "max_tokens": 24, "lookup_history": False}
PLAIN = {**GREEDY, "draft_tokens": 0, "logprobs": 0}
LARGE = (128, 96)  # for Qwen, more rows than a batch holds


@pytest.fixture(scope="module", params=["llama", "gemma3", "qwen2vl"])
def seeing(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("vision") / "model.gguf"
    write_vision_model(path.parent / "draft/draft.gguf", request.param, weights="f32", noise=0.05)
    return write_vision_model(path, request.param, weights="f32")


def asking(*images, text="What is it?"):
    return as_messages([{"role": "user", "content": text, "images": images}])


def by_mtmds_own_helper(engine, text, images, tokens):
    """The log-probability of each of `tokens` after the prompt, from llama.cpp alone."""
    from llama_cpp import mtmd_cpp as mtmd

    target = engine.target
    params = llama.llama_context_default_params()
    params.n_ctx = 1024
    params.n_threads = params.n_threads_batch = 1
    context = llama.llama_init_from_model(target.weights.handle, params)
    options = mtmd.mtmd_context_params_default()
    options.n_threads = 1
    options.use_gpu = False
    projector = mtmd.mtmd_init_from_file(bytes(projector_of(target.weights.path)), target.weights.handle, options)
    bitmaps = []
    for image in (PIL.Image.open(io.BytesIO(data)) for data in images):
        rgb = (ctypes.c_uint8 * (3 * image.width * image.height)).from_buffer_copy(image.tobytes())
        bitmaps.append(mtmd.mtmd_bitmap_init(image.width, image.height, rgb))
    chunks = mtmd.mtmd_input_chunks_init()
    raw = text.encode().replace(b"[image]", mtmd.mtmd_default_marker())
    prompt = mtmd.mtmd_input_text(raw, len(raw), True, True)
    listed = (ctypes.c_void_p * len(bitmaps))(*bitmaps)
    assert not mtmd.mtmd_tokenize(projector, chunks, ctypes.byref(prompt), listed, len(bitmaps))
    end = llama.llama_pos()
    assert not mtmd.mtmd_helper_eval_chunks(projector, context, chunks, 0, 0, 512, True, ctypes.byref(end))
    found = []
    for token in tokens:
        logits = np.ctypeslib.as_array(llama.llama_get_logits_ith(context, -1), (target.vocabulary_size,))
        found.append(logits[token] - np.logaddexp.reduce(logits))
        one = (llama.llama_token * 1)(token)
        batch = llama.llama_batch_get_one(one, 1)
        batch.pos = ctypes.pointer(end)
        assert not llama.llama_decode(context, batch)
        end.value += 1
    cells = mtmd.mtmd_helper_get_n_tokens(chunks)
    mtmd.mtmd_input_chunks_free(chunks)
    for bitmap in bitmaps:
        mtmd.mtmd_bitmap_free(bitmap)
    mtmd.mtmd_free(projector)
    llama.llama_free(context)
    return cells, found


@pytest.mark.parametrize("kernel", ["auto", "off"])
def test_a_reply_is_what_mtmds_own_helper_gives(engine_for, seeing, kernel):
    engine = engine_for(seeing, kernel=kernel)
    images = picture(1, LARGE), picture(2)
    messages = asking(*images, text=f"Is {IMAGE_PLACE} like {IMAGE_PLACE}?")
    text = engine.prompter.rendered(Request(messages, Settings()))
    assert text == "user: Is [image] like [image]?\nassistant:"
    reply = run(engine, messages, **PLAIN)
    cells, expected = by_mtmds_own_helper(engine, text, images, reply.tokens)
    assert reply.usage.prompt_tokens == cells == len(engine.prompter.tokens(Request(messages, Settings())))
    np.testing.assert_allclose(logprobs(reply), expected, atol=0.02)


@needs_kernels
@pytest.mark.parametrize("draft_tokens", [4, "auto"])
def test_drafts_leave_the_text_unchanged(engine_for, seeing, draft_tokens):
    engine = engine_for(seeing, draft=seeing.parent / "draft/draft.gguf", lookup=False)
    messages = asking(picture(1, LARGE))
    options = {**GREEDY, "max_tokens": 80}
    drafted = run(engine, messages, **options, draft_tokens=draft_tokens)
    assert drafted.tokens == run(engine_for(seeing), messages, **options, draft_tokens=0).tokens
    if draft_tokens != "auto":
        assert 0 < drafted.timings.accepted < drafted.timings.drafted
        assert len(draft_model_of(engine).cache.cached(0)) < drafted.usage.prompt_tokens + 80 - 16


@needs_kernels
def test_a_tree_after_an_image_keeps_the_accepted_branch(engine_for, seeing):
    target = (engine := engine_for(seeing)).target
    run(engine, asking(picture(1, LARGE)), **PLAIN)
    prompt = list(target.cached(0))
    target.forward([Chunk(0, [50], 1, [51, 52, 53], [-1, -1, 1])])
    target.commit(0, [1, 2])
    after_the_tree = target.forward([Chunk(0, [54], 1)])[0].logits.copy()
    assert target.rewind(0, [*prompt, 0]) == len(prompt)
    assert np.array_equal(target.forward([Chunk(0, [50, 52, 53, 54], 1)])[0].logits, after_the_tree)


@needs_kernels
def test_only_the_same_image_shares_a_cached_prefix(engine_for, seeing):
    engine = engine_for(seeing)
    first = run(engine, asking(picture(1)), **PLAIN)
    again = run(engine, asking(picture(1), text="What is that?"), **PLAIN)
    other = run(engine, asking(picture(2)), **PLAIN)
    start = engine.prepare(Request(asking(picture(2)), Settings())).images[0].start
    assert again.usage.cached_tokens > first.usage.prompt_tokens - len("it?\nassistant:") - 1
    assert other.usage.cached_tokens == start
    assert logprobs(other) != logprobs(first)
    fresh = engine_for(seeing)
    assert logprobs(again) == logprobs(run(fresh, asking(picture(1), text="What is that?"), **PLAIN))
    assert logprobs(other) == logprobs(run(fresh, asking(picture(2)), **PLAIN))


@needs_kernels
def test_requests_together_get_what_each_gets_alone_and_streams_keep_moving(engine_for, seeing, monkeypatch):
    prompts = ["Only text", asking(picture(1, LARGE)), asking(picture(2), picture(1, LARGE)), asking(picture(1, LARGE))]
    alone = engine_for(seeing)
    client = Client(engine_for(seeing, parallel=4, ctx_size=700))
    batches = record_batches(client.engine.target, monkeypatch)
    requests = [client.submit(prompt, **PLAIN) for prompt in prompts]
    for request, prompt in zip(requests, prompts, strict=True):
        assert logprobs(client.reply(request)) == logprobs(run(alone, prompt, **PLAIN))
    kinds = "".join("i" if chunks[0].image else "t" for chunks in batches)
    assert "it" in kinds[:20]
    assert "ii" not in kinds[:20]


@needs_kernels
def test_a_request_cancelled_at_any_step_leaves_the_cache_sound(engine_for, seeing):
    messages = asking(picture(1, LARGE))
    expected = logprobs(run(engine_for(seeing), messages, **PLAIN))
    engine = engine_for(seeing)
    for steps in range(1, 5):
        run(engine, "Something else", **PLAIN)
        client = Client(engine)
        request = client.submit(messages, **PLAIN)
        for _ in range(steps):
            client.step()
        engine.cancel(request)
        assert logprobs(run(engine, messages, **PLAIN)) == expected


@needs_kernels
@pytest.mark.parametrize("kind", ["MTP", "EAGLE-3", "DFlash"])
def test_a_head_drafts_after_an_image(engine_for, tmp_path, kind):
    pair = tiny_heads.Pair(kind, tmp_path, "f32")
    projector = write_projector(tmp_path / "p.gguf", "qwen2vl", width=tiny_heads.WIDTH)
    engine = engine_for(pair.target_path, draft=pair.head_path, mmproj=projector, lookup=False)
    for seed in 1, 2:
        messages = asking(picture(seed, LARGE))
        drafted = run(engine, messages, **GREEDY, draft_tokens=3)
        assert drafted.timings.accepted
        assert drafted.tokens == run(engine, messages, **PLAIN).tokens


@pytest.mark.parametrize("size", [(1, 1), (1, 5000), (5000, 2), (3, 7)])
def test_any_shape_of_image_is_read(engine_for, seeing, size):
    assert run(engine_for(seeing), asking(picture(1, size)), **PLAIN).tokens


def saved(image, file_format="PNG", **options):
    image.save(file := io.BytesIO(), file_format, **options)
    return file.getvalue()


def test_an_image_as_people_save_it_gives_the_same_pixels():
    image = PIL.Image.open(io.BytesIO(picture()))
    exif = PIL.Image.Exif()
    exif[0x0112] = 6  # taken with the camera on its side
    forms = [saved(image, "BMP"), saved(image, "WEBP", lossless=True), saved(image.convert("RGBA"))]
    forms.append(saved(image.rotate(90, expand=True), exif=exif))
    assert {pixels.decoded(form).tobytes() for form in forms} == {image.tobytes()}
    assert pixels.decoded(saved(PIL.Image.new("RGBA", (2, 2)))).getpixel((0, 0)) == (255, 255, 255)
    assert pixels.decoded(saved(PIL.Image.new("I;16", (2, 2), 0x8000))).getpixel((0, 0)) == (128, 128, 128)
    assert pixels.decoded(saved(PIL.Image.new("CMYK", (8, 8)), "JPEG")).getpixel((0, 0)) == (255, 255, 255)


def png_that_claims(side):
    data = bytearray(picture())
    data[16:24] = side.to_bytes(4, "big") * 2
    data[29:33] = zlib.crc32(data[12:29]).to_bytes(4, "big")
    return bytes(data)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = write_vision_model(tmp_path_factory.mktemp("vision") / "model.gguf")
    with localspec.load(path, draft=None, threads=1, ctx_size=512, **GREEDY) as model:
        yield model


@pytest.mark.parametrize(
    ("images", "message"),
    [
        ([b"not an image"], "not a PNG, JPEG"),
        ([picture()[:-200]], "An image is damaged"),
        ([picture() + bytes(MAX_IMAGE_BYTES)], "limit of 20,000,000 bytes"),
        ([png_that_claims(9000)], "limit of 64,000,000 pixels"),
        ([png_that_claims(2**30)], "limit of 64,000,000 pixels"),
        ([png_that_claims(8000)] * 13, "800,000,000 pixels in all"),
        ([picture()] * (MAX_IMAGES + 1), "at most 64 images"),
        (["no such file.png"], "Cannot read the image no such file.png"),
        ([5], "path or its bytes"),
        ("a.png", "a list"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_image_is_refused(model, images, message):
    with pytest.raises(InvalidInputError, match=message):
        model.chat([{"role": "user", "content": "Hi", "images": images}])


def test_images_come_from_paths_and_count_towards_the_context(model, tmp_path):
    (path := tmp_path / "ünï code.png").write_bytes(picture())
    assert model.info.projector_path.name == "mmproj-model.gguf"
    assert (
        model.chat([{"role": "user", "content": "Hi", "images": [path]}]).text
        == model.chat(asking(picture(), text="Hi")).text
    )
    with pytest.raises(ContextOverflowError):
        model.chat(asking(*[picture()] * 5))
    assert model.count_tokens(asking(text="<__media__>")) == model.count_tokens("<__other__>")


@pytest.mark.parametrize("text", ["http://localhost/a.png", "file:///a.png", "data:image/png;base64,@@", "/a.png"])
def test_only_data_is_taken_from_a_client(text):
    with pytest.raises(InvalidInputError, match=r"fetches none|not valid base64"):
        from_base64("image", text)


def test_a_model_without_a_projector_says_so(engine_for, tiny):
    with pytest.raises(InvalidInputError, match=r"cannot read images.*--mmproj"):
        run(engine_for(tiny), asking(picture()))


def test_a_template_that_drops_an_image_is_an_error(engine_for, tmp_path):
    template = "{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}"
    engine = engine_for(write_vision_model(tmp_path / "model.gguf", "qwen2vl", template=template))
    with pytest.raises(InvalidInputError, match="leaves out an image"):
        run(engine, as_messages([*asking(), {"role": "assistant", "content": "", "images": [picture()]}, *asking()]))


def test_a_broken_projector_is_left_out_unless_it_was_named(tmp_path, caplog):
    path = write_model(tmp_path / "model.gguf")
    projector = write_projector(projector_of(path))
    projector.write_bytes(projector.read_bytes().replace(b"v.blk.0.attn_out.weight", b"v.blk.0.attn_xyz.weight"))
    with localspec.load(path, draft=None, threads=1) as model:
        assert model.info.projector_path is None
    assert "will not read images" in caplog.text
    with pytest.raises(ModelError, match=r"mmproj-model\.gguf"):
        localspec.load(path, draft=None, threads=1, mmproj=projector)

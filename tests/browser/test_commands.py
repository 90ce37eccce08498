"""The menu's two commands, in the real frontend."""

import re
from datetime import date

import pytest
import tune_templates
from playwright.sync_api import expect

from comfyui_dyno.command.html import tuning_page
from support.browser import assert_readable, example

pytestmark = pytest.mark.browser


def kinds(prompt):
    return [node["class_type"] for node in prompt.values()]


def undo(editor):
    editor.js("() => app.extensionManager.command.execute('Comfy.Undo')")


@pytest.mark.parametrize(("name", "models"), [("video_wan2_2_14B_t2v", 2), ("sdxl_simple_example", 2)])
def test_speed_up_goes_after_each_models_last_patch_and_one_undo_takes_it_out(editor, name, models):
    editor.open(tune_templates.read(name))
    before = editor.exported()
    editor.speed_up()
    after = editor.exported()
    assert kinds(after).count("DynoSpeedUp") == models and len(after) == len(before) + models
    assert kinds(after).count("DynoSaveImage") == kinds(before).count("SaveImage") and "SaveImage" not in kinds(after)
    for node_id, node in before.items():
        for input, value in node["inputs"].items():
            now = after[node_id]["inputs"][input]
            if now != value or (input == "model" and node["class_type"].startswith("KSampler")):
                assert ["model", "vae", "clip"][now[1]] == input and after[now[0]]["inputs"][input] == value

    editor.speed_up()
    expect(editor.page.get_by_text("already passes through").last).to_be_visible()
    undo(editor)
    assert editor.exported() == before


def test_the_quick_save_node_fills_in_its_prefix_and_shows_its_picture(editor):
    editor.open(example("Demo"))
    editor.set("KSampler", steps=2)
    editor.set("SaveImage", filename_prefix="%date:yyyy%/steps %KSampler.steps%")
    editor.speed_up()
    (file,) = editor.run()["outputs"][str(editor.node("DynoSaveImage"))]["images"]
    assert (file["subfolder"], file["filename"]) == (str(date.today().year), "steps 2_00001_.png")
    editor.js("() => app.canvas.deselectAll()")
    editor.command("Comfy.Canvas.FitView")  # a node that is out of sight loads no picture
    editor.server.until(lambda: editor.settle() or editor.node("DynoSaveImage", "node.imgs?.[0]?.naturalWidth"))


def test_tuning_shows_progress_is_cancelled_goes_on_and_is_applied(editor):
    editor.open(example("Demo"))
    editor.set("KSampler", steps=3, denoise=0.05)  # every seed is then well clear of the floor, so few are needed
    editor.insert("HeldSteps", before="KSampler", free_calls=3)  # the first run's
    editor.speed_up()
    editor.set("DynoSpeedUp", quality="draft")  # which leaves only the steps to search
    before, dialog = editor.exported(), editor.page.get_by_role("dialog", name="Tune this workflow")

    def press(name):
        dialog.get_by_role("button", name=name).click()

    editor.command("Dyno.Tune")
    dialog.get_by_label("Lowest PSNR").fill("1")
    (budget := dialog.get_by_label("Time budget")).fill("0")
    budget.press("Enter")
    expect(dialog.get_by_role("alert")).to_have_text(re.compile("^The time budget must be a number above 0[^_]*$"))
    budget.fill("900")
    with editor.server.holding_steps():
        budget.press("Enter")
        expect(dialog.get_by_role("cell", name="original")).to_be_visible()
        expect(dialog.get_by_role("status")).to_contain_text("of at most 900 s")
        assert 0 < dialog.locator("progress").evaluate("bar => bar.position") < 1
        press("Cancel")
        expect(dialog.get_by_role("alert")).to_contain_text("Cancelled")
        editor.server.until(lambda: not any(editor.server.get("/queue").values()))

    expect(dialog.get_by_label("Lowest PSNR")).to_have_value("1")
    press("Start")
    expect(dialog.locator(".dyno-conclusion")).to_contain_text("Best: 1 step.")
    assert dialog.locator("img").evaluate_all("all => all.map(img => img.naturalWidth)") == [128, 128]
    assert_readable(dialog.locator(".dyno"))
    assert editor.exported() == before and dialog.get_by_role("alert").count() == 0
    for cfg, notices in ((2, 1), (1, 0)):
        press("Close")
        editor.set("KSampler", cfg=cfg)
        editor.command("Dyno.Tune")
        expect(dialog.get_by_role("alert").filter(has_text="This result is old")).to_have_count(notices)
    press("Apply")
    editor.page.wait_for_function("app.rootGraph.findNodesByType('KSampler')[0]?.widgets[2].value === 1")
    editor.settle()
    editor.note_changes()
    undo(editor)
    assert editor.exported() == before


def test_the_commands_page_draws_from_disk_and_keeps_text_as_text(browser, tmp_path):
    odd = "</script><img src=x> é"
    rows = [
        {"label": "original", "ms": 2000, "speedup": 1, "psnr": 999, "identical": True, "winner": False},
        {"label": "forecast 0.02", "ms": 1000, "speedup": 2, "psnr": 40, "winner": True, "problem": odd},
    ]
    (path := tmp_path / "page.html").write_text(tuning_page({"name": odd, "min_psnr": 35, "rows": rows}), "utf-8")
    with browser.new_page() as page:
        page.goto(path.as_uri())
        assert page.locator("h2").all_inner_texts() == [f"Tuning of {odd}"] and not page.locator("img").count()
        assert page.locator("circle").count() == 2 and "2.00×" in page.locator(".dyno-winner").inner_text()

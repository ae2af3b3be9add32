"""Runs two Gradio applications: a plain Interface at /, and one with several APIs at /blocks."""

import sys

import gradio as gr
import PIL.Image
import uvicorn
from counting_model import CountingOnnxModel
from fastapi import FastAPI

MODEL = CountingOnnxModel()


def classify_path(state, scale, path):
    assert scale == 7, "The slider must receive its default value."
    return state, "done", MODEL.predict_named_scores(PIL.Image.open(path))


def classify_rgb(image):
    assert image.shape[2] == 3, "Gradio must convert the image to its image_mode."
    return MODEL.predict_name(PIL.Image.fromarray(image))


def raise_error(image):
    raise gr.Error("The GPU quota is exceeded.", print_exception=False)


if __name__ == "__main__":
    interface = gr.Interface(
        MODEL.predict_named_scores, gr.Image(type="pil", image_mode=None), gr.Label()
    )
    with gr.Blocks() as blocks:
        session_state = gr.State()
        gr.Button().click(
            classify_path,
            [session_state, gr.Slider(0, 10, 7), gr.Image(type="filepath")],
            [session_state, gr.Textbox(), gr.Label()],
        )
        gr.Button().click(classify_rgb, gr.Image(), gr.Textbox())
        gr.Button().click(raise_error, gr.Image(), gr.Label())
    application = gr.mount_gradio_app(FastAPI(), blocks, "/blocks", ssr_mode=False)
    application = gr.mount_gradio_app(application, interface, "/", ssr_mode=False)
    uvicorn.run(application, host="127.0.0.1", port=int(sys.argv[1]), log_level="warning")

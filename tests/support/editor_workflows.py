"""Workflows as the editor saves them, drawn by hand."""

from comfyui_dyno.workflows.editor_widgets import has_widget
from comfyui_dyno.workflows.node_inputs import inputs_of


def overlap(a, b):
    return all(a[i] < b[i] + b[i + 2] and b[i] < a[i] + a[i + 2] for i in (0, 1))


class Drawing:
    """Inputs are given as the outputs that `add` returns. A type that the server lacks has one output of any type."""

    def __init__(self, node_types):
        self.node_types, self.nodes, self.links, self.extra = node_types, [], [], {}

    def add(self, kind, values=(), mode=0, **links):
        declared, id = self.node_types.get(kind, {}), len(self.nodes) + 1
        takes = {input.name: input for input in inputs_of(declared)}
        names = [*(name for name, input in takes.items() if not has_widget(input)), *links]
        inputs = [
            {"name": name, "type": getattr(takes.get(name), "kind", "*"), "link": None} for name in dict.fromkeys(names)
        ]
        for slot, input in enumerate(inputs):
            input |= (
                {"widget": {"name": input["name"]}}
                if input["name"] in takes and has_widget(takes[input["name"]])
                else {}
            )
            if source := links.get(input["name"]):
                input["link"] = len(self.links) + 1
                output = self.nodes[source[0] - 1]["outputs"][source[1]]
                output["links"].append(input["link"])
                self.links.append([input["link"], *source, id, slot, output["type"]])
        outputs = [{"name": str(type), "type": type, "links": []} for type in declared.get("output", ["*"])]
        self.nodes.append(
            {"id": id, "type": kind, "mode": mode, "pos": [400 * (id % 40), 400 * (id // 40)], "size": [300, 200]}
            | {"flags": {}, "order": id, "properties": {}, "inputs": inputs, "outputs": outputs}
            | {"widgets_values": list(values)}
        )
        return [(id, slot) for slot in range(len(outputs))] if len(outputs) > 1 else (id, 0)

    def demo(self):
        """The demo model's outputs: the model, two conditionings, a latent and the VAE."""
        self.model, *self.conditionings, self.latent, self.vae = self.add("DynoDemoModel")

    def picture(self, model=None, vae=None, latent=None, **more):
        """A sampler, a decoder and Save Image. Gives the sampler's latent."""
        positive, negative = self.conditionings
        links = {"model": model or self.model, "positive": positive, "negative": negative}
        values = [1, "fixed", 20, 1, "euler", "simple", 1]
        latent = self.add("KSampler", values, **links, latent_image=latent or self.latent, **more)
        self.add("SaveImage", ["a"], images=self.add("VAEDecode", samples=latent, vae=vae or self.vae))
        return latent

    @property
    def saved(self):
        ends = {"last_node_id": len(self.nodes), "last_link_id": len(self.links), "version": 0.4}
        return {"nodes": self.nodes, "links": self.links, "extra": self.extra, "groups": [], **ends}

"""The text of a file for custom_nodes. A POST of true or false to /stand_ins turns `stand_ins.py` on or off."""

from pathlib import Path

SWITCH = f"""
import sys
from aiohttp import web
from server import PromptServer

NODE_CLASS_MAPPINGS, patches = {{}}, []

@PromptServer.instance.routes.post("/stand_ins")
async def switch(request):
    if await request.json():
        sys.path.append({str(Path(__file__).parent)!r})
        import stand_ins
        patches.append(stand_ins.installed())
    else:
        patches.pop().close()
    return web.json_response(None)
"""

import json
from concurrent.futures import ThreadPoolExecutor

from tests.server.calls import CHAT, chat, chat_body, content, events, streamed_text
from tests.serving import serving, wait_for

BY_ROUTE_ONLY = ("--file_system_poll_wait_seconds", 0)


def write_config(folder, *names):
    entries = [{"config": {"name": name, "base_path": name}} for name in names]
    (folder / "config.json").write_text(json.dumps({"model_config_list": entries}))
    return folder / "config.json"


def status(server, name):
    [version] = server.http.get("/v1/config").json()[name]["model_version_status"]
    return version["state"], version["status"]["error_code"]


def reload(server):
    return server.http.post("/v1/config/reload").status_code


def test_a_changed_graph_is_picked_up_and_streams_in_flight_finish(graph):
    file = graph(text="old ", repeat=True, token_seconds=0.05, in_worker=True)
    with serving("--config", file) as server:
        with server.http.stream("POST", CHAT, json=chat_body(stream=True)) as old:
            lines = old.iter_lines()
            next(lines)
            graph(text="new")
            wait_for(lambda: content(chat(server, max_tokens=1)) == "new")
            more = [next(lines) for _ in range(200)]
            assert set(streamed_text(more).split()) == {"old"}
            assert server.descendants()
        wait_for(lambda: not server.descendants())


def test_broken_graphs_leave_the_rest_and_the_last_good_version_serving(graph, tmp_path):
    good = graph("good/graph.pbtxt", text="Good")
    graph("bad/graph.pbtxt").write_text("node { calculator: 'NoSuch' }")
    config = write_config(tmp_path, "good", "bad")
    with serving("--config_path", config, *BY_ROUTE_ONLY) as server:
        assert server.http.get("/v2/health/ready").status_code == 200
        assert status(server, "bad") == ("LOADING", "FAILED_PRECONDITION")
        assert chat(server, "bad").status_code == 503
        assert "NoSuch" in server.log

        good.write_text(good.read_text().replace('models_path: "', 'models_path: "/missing'))
        graph("bad/graph.pbtxt", text="Mended")
        assert reload(server) == 201
        assert status(server, "good") == ("AVAILABLE", "FAILED_PRECONDITION")
        assert [content(chat(server, name)) for name in ("good", "bad")] == ["Good", "Mended"]
        assert str(tmp_path) not in server.http.get("/v1/config").text

        config.write_text("{")
        assert reload(server) == 400
        assert content(chat(server, "bad")) == "Mended"

        write_config(tmp_path, "bad")
        assert (reload(server), reload(server)) == (201, 200)
        assert chat(server, "good").status_code == 404


def test_a_removed_model_finishes_its_requests(graph, tmp_path):
    graph("m/graph.pbtxt", text="tick ", repeat=True, token_seconds=0.02)
    with serving("--config_path", write_config(tmp_path, "m"), *BY_ROUTE_ONLY) as server:
        with server.http.stream("POST", CHAT, json=chat_body(stream=True, max_tokens=80)) as stream:
            write_config(tmp_path)
            assert reload(server) == 201
            chunks = events(stream.iter_lines())
        assert chunks[-1]["choices"][0]["finish_reason"] == "length"
        assert chat(server).status_code == 404


def test_models_load_on_first_use_and_unload_when_idle(graph):
    files = [graph(f"{name}.pbtxt", text=name, in_worker=True) for name in "ab"]
    with serving("--config", files[0], "--config", files[1], "--idle_unload_seconds", 2) as server:
        assert not server.descendants()
        assert content(chat(server, "a")) == "a"
        wait_for(lambda: not server.descendants())
        assert [model.id for model in server.openai().models.list()] == ["a", "b"]
        assert server.http.get("/v2/health/ready").status_code == 200

        with ThreadPoolExecutor() as pool:
            answers = pool.map(lambda stream: chat(server, "a", stream=stream), [False, True])
            assert list(map(content, answers)) == ["a", "a"]
        assert server.log.count("Loaded the model 'a'") == 2
        assert "Loaded the model 'b'" not in server.log

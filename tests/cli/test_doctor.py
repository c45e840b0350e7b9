from acclimate import doctor
from tests.running import acclimate


def test_doctor_checks_the_engines_that_can_run():
    result = acclimate("doctor")
    assert result.returncode == 0, result.stdout + result.stderr
    for part in ("driver", "CUDA", "JetPack", "tensorrt", "CPUExecutionProvider"):
        assert part in result.stdout
    assert "ok           onnxruntime in FP32 on the CPU" in result.stdout
    assert "ok           pytorch in FP32" in result.stdout


def test_clashing_onnx_runtime_wheels_are_spotted(tmp_path, monkeypatch):
    for name in ("onnxruntime", "onnxruntime_gpu"):
        (folder := tmp_path / f"{name}-1.0.dist-info").mkdir()
        (folder / "METADATA").write_text(f"Name: {name}\nVersion: 1.0\n")
    monkeypatch.syspath_prepend(tmp_path)
    (finding,) = doctor.installation_problems()
    assert "pip uninstall" in finding.detail


def test_jetpack_is_read_from_the_release_file(tmp_path, monkeypatch):
    (tmp_path / "release").write_text("# R36 (release), REVISION: 4.3, GCID: 1, BOARD: generic\n")
    monkeypatch.setattr(doctor, "_TEGRA_RELEASE", tmp_path / "release")
    assert doctor.environment()["JetPack"] == "6 (L4T 36.4.3)"

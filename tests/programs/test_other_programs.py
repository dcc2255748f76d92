"""Programs that know nothing of us give plain JAX's output, with only the variable changed."""

import re
import sys

import pytest
from processes import REPOSITORY, TRAIN

LIBRARIES = {
    "flax": """
        import optax
        from flax import nnx
        rngs = nnx.Rngs(0)
        model = nnx.Sequential(nnx.Linear(3, 8, rngs=rngs), nnx.Dropout(0.2, rngs=rngs))
        optimizer = nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)
        @nnx.jit
        def step(model, optimizer):
            loss, gradients = nnx.value_and_grad(lambda m: (m(jnp.ones((4, 3))) ** 2).mean())(model)
            optimizer.update(model, gradients)
            return loss
        print([float(step(model, optimizer)) for _ in range(3)])
    """,
    "equinox": """
        import equinox as eqx
        model = eqx.nn.MLP(2, 1, 8, 1, key=jax.random.key(0))
        @eqx.filter_jit
        def predict(model, x):
            return model(eqx.error_if(x, x.min() < 0, "inputs must be positive"))
        for sign in (1, -1, 1, -1):
            try:
                print(predict(model, sign * jnp.ones(2)))
            except eqx.EquinoxRuntimeError as error:
                print("caught", "inputs must be positive" in str(error))
    """,
    "keras": """
        os.environ.update(KERAS_BACKEND="jax", KERAS_HOME=os.getcwd())
        import keras
        keras.utils.set_random_seed(0)
        x = np.random.default_rng(0).normal(size=(64, 4)).astype("float32")
        model = keras.Sequential([keras.layers.Dense(8, "relu"), keras.layers.Dense(1)])
        model.compile("adam", "mse")
        print(model.fit(x, x.sum(1), epochs=2, verbose=0).history, model.predict(x[:2], verbose=0))
    """,
    "progress bar": """
        import tqdm
        with tqdm.tqdm(total=20, file=sys.stdout, bar_format="{n}/{total}", mininterval=0) as bar:
            def step(total, i):
                advance = lambda: jax.debug.callback(lambda: bar.update(5))
                jax.lax.cond(i % 5 == 4, advance, lambda: None)
                return total + i, None
            total, _ = jax.lax.scan(step, 0, jnp.arange(20))
            jax.effects_barrier()
        print(total)
    """,
}


@pytest.mark.parametrize(
    "library",
    [pytest.param(name, marks=pytest.mark.slow if name == "keras" else ()) for name in LIBRARIES],
)
def test_a_library(launch, vacant_server, library):
    plain = launch.program(LIBRARIES[library], JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES=2)
    ours = launch.program(LIBRARIES[library], target=vacant_server.target)
    if plain.wait() and (error := re.search("ImportError: .* from 'jax.*'", plain.stderr)):
        pytest.skip(f"{library} does not support this JAX: {error[0]}")
    assert plain.popen.returncode == 0, plain.stderr
    assert ours.succeeds().stdout == plain.stdout != ""
    assert "pathways: using" in ours.stderr


def assert_trains_like(plain, ours, devices):
    epochs = r"(epoch.*\n){10}"
    assert re.fullmatch(rf"training on {devices} x cpu\n{epochs}accuracy 9\d\.\d%\n", plain)
    assert ours.succeeds().stdout == plain
    assert re.fullmatch("pathways: using .*\n", ours.stderr)


def test_the_training_example_on_an_embedded_server(launch):
    assert not re.search("pathways|proxy", TRAIN.read_text(), re.IGNORECASE)
    plain, ours = launch.script(TRAIN, JAX_PLATFORMS="cpu"), launch.script(TRAIN)
    assert_trains_like(plain.succeeds().stdout, ours, devices=1)


@pytest.mark.any_server  # test_programs.py in tests/cluster trains on clusters.
def test_the_training_example_on_a_running_server(launch, server, plain_training):
    assert_trains_like(plain_training, launch.script(TRAIN, target=server.target), devices=4)


@pytest.mark.slow
def test_a_sample_of_jaxs_primitive_harnesses(launch):
    runner = REPOSITORY / "tests" / "conformance" / "run.py"
    summary = launch.command(sys.executable, runner, "--sample", 50).succeeds().stdout
    assert re.match(r"100 ran, (100|9\d) pass on plain JAX, \1 of those pass", summary)

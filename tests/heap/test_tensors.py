import pytest

SOURCE = """
    import warnings

    import pytest, torch
    from torch.utils._python_dispatch import TorchDispatchMode
    from torch.utils.checkpoint import checkpoint

    from pytest_torchguard.heap.walk import Walk, reached
    from pytest_torchguard.heap.paths import follow

    SAVED = pytest.mark.skipif(not hasattr(torch._C._autograd.SavedTensor, "data"), reason="can't show what it saved")

    def address(tensor):
        return "address", tensor.untyped_storage().data_ptr()

    def holds(root, *addresses):
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            return reached([root], set(addresses)) == set(addresses)

    def leaf():
        return torch.ones(4, 4, requires_grad=True)

    def test_unrelated():
        other = leaf()
        assert not holds(leaf().sin().sum(), address(other))

    def test_dense_gradient():
        weight = leaf()
        weight.sum().backward()
        walk = Walk({address(weight.grad)})
        [(_, gradient)] = walk.matches([weight])
        assert [step.text for step in follow(walk.chain_to(gradient))] == [".grad"]
        assert walk.outermost_tensor(gradient) is weight

    def test_retained_gradient():
        hidden = leaf() * 2
        hidden.retain_grad()
        hidden.sum().backward()
        assert holds(hidden, address(hidden.grad))

    def test_sparse_gradient():
        table = torch.nn.Embedding(4, 4, sparse=True)
        table(torch.tensor([1])).sum().backward()
        assert holds(table, address(table.weight.grad._indices()), address(table.weight.grad._values()))

    @pytest.mark.parametrize("layout", ["csr", "csc", "bsr", "bsc"])
    def test_compressed(layout):
        sparse = getattr(torch.eye(4), f"to_sparse_{layout}")(*[(2, 2)] * layout.startswith("b"))
        indices = sparse.col_indices() if layout.endswith("r") else sparse.row_indices()
        assert holds(sparse, address(sparse.values()), address(indices))

    def test_script_module():
        module = torch.jit.trace(torch.nn.Sequential(torch.nn.Linear(2, 2)), torch.ones(2))
        assert holds(module._c, *map(address, module.parameters()))

    def test_leaf_of_a_graph():
        weight = leaf()
        assert holds(weight.sum() + 1, address(weight))

    def test_chain_ends_at_the_graph():
        weight = leaf()
        loss = weight.sum() + 1 + 1
        walk = Walk({address(weight)})
        [(_, found)] = walk.matches([[loss]])
        assert [step.text for step in follow(walk.chain_to(found))] == ["[0]", ".grad_fn"]
        assert walk.outermost_tensor(found) is loss

    @SAVED
    def test_saved_tensors_until_backward():
        hidden = leaf() * 2
        result = hidden.sin().exp()
        loss = result.sum()
        assert holds(loss, address(hidden), address(result))
        loss.backward()
        assert not holds(loss, address(hidden))

    @SAVED
    def test_custom_function():
        saved, noted = torch.ones(1), torch.ones(1)

        class Custom(torch.autograd.Function):
            @staticmethod
            def forward(ctx, value):
                ctx.save_for_backward(saved)
                ctx.noted = noted
                return value * 1

        assert holds(Custom.apply(leaf()).sum(), address(saved), address(noted))

    @SAVED
    def test_checkpoint_is_not_recomputed():
        calls, hidden = [], leaf() * 2
        loss = checkpoint(lambda value: calls.append(1) or value.sin(), hidden, use_reentrant=False)
        assert holds(loss, address(hidden))
        assert calls == [1]

    def test_no_user_code_runs():
        calls = []

        class Subclass(torch.Tensor):
            @classmethod
            def __torch_function__(cls, function, *args, **kwargs):
                calls.append(function)

        class Mode(TorchDispatchMode):
            def __torch_dispatch__(self, function, types, args=(), kwargs=None):
                calls.append(function)
                return function(*args, **(kwargs or {}))

        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor, calls.append):
            roots = [leaf().sin(), leaf().as_subclass(Subclass), leaf().to_sparse(), torch.ones(1, device="meta")]
        roots.append(torch._subclasses.FakeTensorMode().from_tensor(leaf()))
        with Mode():
            assert not holds(roots, ("address", 1))
            assert calls == []
            torch.ones(1)
        assert calls != []
"""


@pytest.mark.linux
@pytest.mark.torch
def test_what_a_tensor_holds(suite):
    assert suite.write(SOURCE).plain().status == 0

// A plain OpenVINO program with a wide path: a call that waits, one that doesn't, and one on a tensor of its own.
#include <iostream>
#include <openvino/openvino.hpp>
#include <vector>

int main(int, char** arguments) {
    ov::Core core;
    const std::string path = arguments[1];
    const ov::AnyMap in_f32{ov::device::properties("CPU", ov::hint::inference_precision(ov::element::f32))};
    ov::CompiledModel model = core.compile_model(std::wstring(path.begin(), path.end()), "CPU", in_f32);
    ov::InferRequest request = model.create_infer_request();
    ov::Tensor input = request.get_input_tensor();
    input.set_shape({1, 3, 32, 32});
    for (size_t at = 0; at < input.get_size(); ++at) input.data<float>()[at] = (at % 7) / 7.0f;
    request.infer();
    request.start_async();
    request.wait();

    std::vector<float> own(input.get_size(), 0.5f);
    request.set_input_tensor(ov::Tensor(ov::element::f32, input.get_shape(), own.data()));
    request.infer();
    std::cout << request.get_output_tensor().data<float>()[0] << '\n';
}

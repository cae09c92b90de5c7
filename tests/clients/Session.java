import gradwire.client.ApiClient;
import gradwire.client.api.ComputeApi;
import gradwire.client.model.ComputeRequest;
import gradwire.client.model.Tensor;
import java.util.List;
import java.util.Map;

/** A user's program on the generated Java client. It prints what it saw, as JSON. */
public class Session {
  public static void main(String[] args) throws Exception {
    var client = new ApiClient();
    client.updateBaseUri(args[0]);
    client.setRequestInterceptor(request -> request.header("Authorization", "Bearer " + args[1]));
    var x = new Tensor().shape(List.of(3L)).data(List.of(4.0, 0.25, Double.NaN));
    var request = new ComputeRequest().program("sqrt(x)").putInputsItem("x", x).addWrtItem("x");
    List<Double> gradient = new ComputeApi(client).compute(request).getGradients().get("x").getData();
    System.out.println(client.getObjectMapper().writeValueAsString(Map.of("gradient", gradient)));
  }
}

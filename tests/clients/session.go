// A user's program on the generated Go client. It prints what it saw, as JSON.
package main

import (
	"context"
	"encoding/json"
	"log"
	"os"

	gradwire "example.com/gradwire/client"
)

func main() {
	config := gradwire.NewConfiguration()
	config.Servers = gradwire.ServerConfigurations{{URL: os.Args[1]}}
	keyed := context.WithValue(context.Background(), gradwire.ContextAccessToken, os.Args[2])
	x := gradwire.Tensor{Shape: []int64{3}, Data: []gradwire.Scalar{
		{Float64: gradwire.PtrFloat64(4)},
		{Float64: gradwire.PtrFloat64(0.25)},
		{String: gradwire.PtrString("NaN")},
	}}
	request := gradwire.NewComputeRequest("sqrt(x)")
	request.SetInputs(map[string]gradwire.Tensor{"x": x})
	request.SetWrt([]string{"x"})
	reply, _, err := gradwire.NewAPIClient(config).ComputeAPI.Compute(keyed).ComputeRequest(*request).Execute()
	if err != nil {
		log.Fatal(err)
	}
	json.NewEncoder(os.Stdout).Encode(map[string]any{"gradient": reply.Gradients["x"].Data})
}

// Prints each device's name and link layer, from files that it reads without the C library.
package main

import (
	"fmt"
	"log"
	"os"
)

func main() {
	devices, err := os.ReadDir("/sys/class/infiniband")
	if err != nil {
		log.Fatal(err)
	}
	for _, device := range devices {
		layer, err := os.ReadFile("/sys/class/infiniband/" + device.Name() + "/ports/1/link_layer")
		if err != nil {
			log.Fatal(err)
		}
		fmt.Printf("%s %s", device.Name(), layer)
	}
}

// Package nodeaddress follows the machine's own addresses and routes.
package nodeaddress

const figures = JSON.parse(document.getElementById("figures").textContent);
const config = { responsive: true, displaylogo: false, modeBarButtons: [["toImage", "resetScale2d"]] };
document.querySelectorAll(".chart").forEach((chart, index) => {
  Plotly.newPlot(chart, figures[index].data, figures[index].layout, config);
});

for (const button of document.querySelectorAll(".code button")) {
  button.addEventListener("click", () => {
    const code = button.previousElementSibling;
    getSelection().selectAllChildren(code);
    navigator.clipboard?.writeText(code.textContent).then(
      () => (button.textContent = "Copied"),
      () => (button.textContent = "Selected"),
    );
  });
}
